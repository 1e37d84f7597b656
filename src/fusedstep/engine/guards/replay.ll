; The native half of engine/replay.py, in LLVM IR. scan.py binds the symbols that begin with `fusedstep.`, and
; loads this text after that of scan.ll, whose functions it uses. Both entries need the GIL.

; The words of `replay._Job`.
%Replay = type { i64, i64, i64, ptr, ptr, i64, ptr, ptr, ptr, ptr }

; Mixes the object's identity into the hash. A plain tensor also joins the list `tensors`.
define internal i64 @visit(i64 %hash, ptr %object, ptr %tensors) {
  %identity = ptrtoint ptr %object to i64
  %mixed = call i64 @mix(i64 %hash, i64 %identity)
  %is_tensor = call i1 @is_plain(ptr %object)
  br i1 %is_tensor, label %collect, label %done
collect:
  call i32 @fusedstep.PyList_Append(ptr %tensors, ptr %object)
  br label %done
done:
  ret i64 %mixed
}

; Visits the object, and its items if it is a list.
define internal i64 @visit_with_items(i64 %hash, ptr %object, ptr %tensors) {
entry:
  %own = call i64 @visit(i64 %hash, ptr %object, ptr %tensors)
  %class.at = getelementptr ptr, ptr %object, i64 1
  %class = load ptr, ptr %class.at
  %is_list = icmp eq ptr %class, @fusedstep.List
  br i1 %is_list, label %open, label %single
single:
  ret i64 %own
open:
  %count = call i64 @fusedstep.PyList_Size(ptr %object)
  %first = call i64 @mix(i64 %own, i64 %count)
  br label %next
next:
  %k = phi i64 [0, %open], [%k.next, %item]
  %h = phi i64 [%first, %open], [%h.next, %item]
  %more = icmp slt i64 %k, %count
  br i1 %more, label %item, label %done
item:
  %found = call ptr @fusedstep.PyList_GetItem(ptr %object, i64 %k)
  %h.next = call i64 @visit(i64 %h, ptr %found, ptr %tensors)
  %k.next = add i64 %k, 1
  br label %next
done:
  ret i64 %h
}

; Visits a dict: its keys, and its values but that of the key `skipped`. With `is_nested`, each value is such a dict.
define internal i64 @visit_dict(i64 %hash, ptr %dict, ptr %skipped, i1 %is_nested, ptr %tensors) {
entry:
  %position = alloca i64
  %key.at = alloca ptr
  %value.at = alloca ptr
  store i64 0, ptr %position
  %first = call i64 @visit(i64 %hash, ptr %dict, ptr %tensors)
  br label %next
next:
  %h = phi i64 [%first, %entry], [%with_key, %item], [%with_dict, %nested], [%with_value, %flat]
  %status = call i32 @fusedstep.PyDict_Next(ptr %dict, ptr %position, ptr %key.at, ptr %value.at)
  %more = icmp ne i32 %status, 0
  br i1 %more, label %item, label %done
item:
  %key = load ptr, ptr %key.at
  %value = load ptr, ptr %value.at
  %identity = ptrtoint ptr %key to i64
  %with_key = call i64 @mix(i64 %h, i64 %identity)
  %is_skipped = icmp eq ptr %key, %skipped
  br i1 %is_skipped, label %next, label %choose
choose:
  br i1 %is_nested, label %nested, label %flat
nested:
  %with_dict = call i64 @visit_dict(i64 %with_key, ptr %value, ptr null, i1 false, ptr %tensors)
  br label %next
flat:
  %with_value = call i64 @visit_with_items(i64 %with_key, ptr %value, ptr %tensors)
  br label %next
done:
  %closed = call i64 @mix(i64 %h, i64 1)
  ret i64 %closed
}

; Mixes in what `scan` says of these tensors. The result is odd, or 0 if `scan` cannot tell or the hash was 0.
define internal i64 @with_scan(i64 %hash, ptr %tensors, ptr %room, i64 %capacity, ptr %job) {
entry:
  %count = call i64 @fusedstep.PyList_Size(ptr %tensors)
  %fits = icmp ule i64 %count, %capacity
  %is_sound = icmp ne i64 %hash, 0
  %can_scan = and i1 %fits, %is_sound
  br i1 %can_scan, label %ask, label %unknown
ask:
  %knows_all = call i64 @scan(ptr %tensors, ptr %room, ptr %job)
  %is_known = icmp ne i64 %knows_all, 0
  br i1 %is_known, label %next, label %unknown
next:
  %k = phi i64 [0, %ask], [%k.next, %word]
  %h = phi i64 [%hash, %ask], [%h.next, %word]
  %more = icmp slt i64 %k, %count
  br i1 %more, label %word, label %done
word:
  %word.at = getelementptr i64, ptr %room, i64 %k
  %found = load i64, ptr %word.at
  %h.next = call i64 @mix(i64 %h, i64 %found)
  %k.next = add i64 %k, 1
  br label %next
done:
  %odd = or i64 %h, 1
  ret i64 %odd
unknown:
  ret i64 0
}

; One hash of all that a step depends on, or 0. It fills `written` with the weights and the state, and it writes the
; gradients' addresses as `scan` does.
define i64 @survey(ptr %replay, ptr %groups, ptr %state, ptr %gradients, ptr %written) {
entry:
  %job = load %Replay, ptr %replay
  %rate_key = extractvalue %Replay %job, 3
  %room = extractvalue %Replay %job, 4
  %capacity = extractvalue %Replay %job, 5
  %locator = extractvalue %Replay %job, 6
  %count = call i64 @fusedstep.PyList_Size(ptr %groups)
  br label %next
next:
  %k = phi i64 [0, %entry], [%k.next, %group]
  %h = phi i64 [%count, %entry], [%h.next, %group]
  %more = icmp slt i64 %k, %count
  br i1 %more, label %group, label %rest
group:
  %dict = call ptr @fusedstep.PyList_GetItem(ptr %groups, i64 %k)
  %h.next = call i64 @visit_dict(i64 %h, ptr %dict, ptr %rate_key, i1 false, ptr %written)
  %k.next = add i64 %k, 1
  br label %next
rest:
  %with_state = call i64 @visit_dict(i64 %h, ptr %state, ptr null, i1 true, ptr %written)
  %nonzero = or i64 %with_state, 1
  %with_written = call i64 @with_scan(i64 %nonzero, ptr %written, ptr %room, i64 %capacity, ptr null)
  %all = call i64 @with_scan(i64 %with_written, ptr %gradients, ptr %room, i64 %capacity, ptr %locator)
  ret i64 %all
}

; If there is a ticket, and the survey finds no change: runs the kernels without the GIL, notes the ticket as the last
; that ran, and tells autograd if the step was applied.
define void @replay(ptr %replay, ptr %groups, ptr %state, ptr %gradients, ptr %written) {
entry:
  %job = load %Replay, ptr %replay
  %ticket = extractvalue %Replay %job, 0
  %may_run = icmp ne i64 %ticket, 0
  br i1 %may_run, label %check, label %done
check:
  %found = call i64 @survey(ptr %replay, ptr %groups, ptr %state, ptr %gradients, ptr %written)
  %expected = extractvalue %Replay %job, 2
  %is_same = icmp eq i64 %found, %expected
  br i1 %is_same, label %run, label %done
run:
  %kernels = extractvalue %Replay %job, 7
  %launches = extractvalue %Replay %job, 8
  %applied.at = extractvalue %Replay %job, 9
  %thread = call ptr @fusedstep.PyEval_SaveThread()
  call void %kernels(ptr %launches)
  call void @fusedstep.PyEval_RestoreThread(ptr %thread)
  %last_run.at = getelementptr i64, ptr %replay, i64 1
  store i64 %ticket, ptr %last_run.at
  %applied = load double, ptr %applied.at
  %is_applied = fcmp one double %applied, 0.0
  br i1 %is_applied, label %tell, label %done
tell:
  call i64 @bump(ptr %written)
  br label %done
done:
  ret void
}

@fusedstep.List = external global i8
declare i32 @fusedstep.PyList_Append(ptr, ptr)
declare i32 @fusedstep.PyDict_Next(ptr, ptr, ptr, ptr)
declare ptr @fusedstep.PyEval_SaveThread()
declare void @fusedstep.PyEval_RestoreThread(ptr)
