; The native loops of scan.py, in LLVM IR. Each symbol that begins with `fusedstep.` is bound when they are loaded.
; `scan` writes a 64-bit hash of each tensor's look, or 0 where it cannot tell, and returns whether it could for all.
; With no job, a tensor's address is part of its hash.
; A Python object has its class at byte 8, and a tensor its handle at byte 16: `internals.c_functions` checks both.

%Job = type { ptr, ptr, ptr, ptr, i64 }

define internal i64 @mix(i64 %hash, i64 %word) {
  %a = xor i64 %hash, %word
  %b = mul i64 %a, -7046029254386353131
  %c = lshr i64 %b, 32
  %d = xor i64 %b, %c
  ret i64 %d
}

; Whether the object is a tensor of torch's own class.
define internal i1 @is_plain(ptr %object) {
  %class.at = getelementptr ptr, ptr %object, i64 1
  %class = load ptr, ptr %class.at
  %is_tensor = icmp eq ptr %class, @fusedstep.Tensor
  %is_parameter = icmp eq ptr %class, @fusedstep.Parameter
  %is_updated = icmp eq ptr %class, @fusedstep.Updated
  %is_weight = or i1 %is_parameter, %is_updated
  %is_plain = or i1 %is_tensor, %is_weight
  ret i1 %is_plain
}

; The handle of the list's item, or null unless it is such a tensor.
define internal ptr @plain(ptr %list, i64 %k) {
  %object = call ptr @fusedstep.PyList_GetItem(ptr %list, i64 %k)
  %is_plain = call i1 @is_plain(ptr %object)
  %handle = getelementptr i8, ptr %object, i64 16
  %found = select i1 %is_plain, ptr %handle, ptr null
  ret ptr %found
}

; The same, but null too for a tensor from inference mode, which has no version counter.
define internal ptr @handle(ptr %list, i64 %k) {
  %handle = call ptr @plain(ptr %list, i64 %k)
  %is_other = icmp eq ptr %handle, null
  br i1 %is_other, label %other, label %ask
ask:
  %is_inference = call zeroext i1 @fusedstep.is_inference(ptr %handle)
  %found = select i1 %is_inference, ptr null, ptr %handle
  ret ptr %found
other:
  ret ptr null
}

; Each tensor is a few small records, scattered over the heap. A handle points to the first, and its third word to the
; storage's. A wrong guess costs nothing but the fetch.
define internal void @fetch_ahead(ptr %list, i64 %k, i64 %count) {
entry:
  %far = add i64 %k, 8
  %is_there = icmp slt i64 %far, %count
  br i1 %is_there, label %fetch_tensor, label %done
fetch_tensor:
  %far.handle = call ptr @plain(ptr %list, i64 %far)
  %near = add i64 %k, 4
  %near.handle = call ptr @plain(ptr %list, i64 %near)
  %far.is_plain = icmp ne ptr %far.handle, null
  %near.is_plain = icmp ne ptr %near.handle, null
  %are_plain = and i1 %far.is_plain, %near.is_plain
  br i1 %are_plain, label %fetch, label %done
fetch:
  %line0 = load ptr, ptr %far.handle
  %line1 = getelementptr i8, ptr %line0, i64 64
  %line2 = getelementptr i8, ptr %line0, i64 128
  %line3 = getelementptr i8, ptr %line0, i64 175
  call void @llvm.prefetch.p0(ptr %line0, i32 0, i32 3, i32 1)
  call void @llvm.prefetch.p0(ptr %line1, i32 0, i32 3, i32 1)
  call void @llvm.prefetch.p0(ptr %line2, i32 0, i32 3, i32 1)
  call void @llvm.prefetch.p0(ptr %line3, i32 0, i32 3, i32 1)
  %record = load ptr, ptr %near.handle
  %storage.at = getelementptr ptr, ptr %record, i64 2
  %storage0 = load ptr, ptr %storage.at
  %storage1 = getelementptr i8, ptr %storage0, i64 64
  call void @llvm.prefetch.p0(ptr %storage0, i32 0, i32 3, i32 1)
  call void @llvm.prefetch.p0(ptr %storage1, i32 0, i32 3, i32 1)
  br label %done
done:
  ret void
}

define i64 @bump(ptr %list) {
entry:
  %count = call i64 @fusedstep.PyList_Size(ptr %list)
  br label %next
next:
  %k = phi i64 [0, %entry], [%k.next, %raise]
  %more = icmp slt i64 %k, %count
  br i1 %more, label %open, label %done
open:
  call void @fetch_ahead(ptr %list, i64 %k, i64 %count)
  %t = call ptr @handle(ptr %list, i64 %k)
  %is_other = icmp eq ptr %t, null
  br i1 %is_other, label %unknown, label %raise
raise:
  call void @fusedstep.bump_version(ptr %t)
  %k.next = add i64 %k, 1
  br label %next
done:
  ret i64 1
unknown:
  ret i64 0
}

define i64 @scan(ptr %list, ptr %hashes, ptr %job) {
entry:
  %count = call i64 @fusedstep.PyList_Size(ptr %list)
  %strided = call i32 @fusedstep.layout_strided()
  br label %next
next:
  %k = phi i64 [0, %entry], [%k.next, %open]
  %knows_all = phi i64 [1, %entry], [%knows_all.next, %open]
  %more = icmp slt i64 %k, %count
  br i1 %more, label %open, label %done
open:
  call void @fetch_ahead(ptr %list, i64 %k, i64 %count)
  %hash = call i64 @describe(ptr %list, i64 %k, ptr %job, i32 %strided)
  %hash.at = getelementptr i64, ptr %hashes, i64 %k
  store i64 %hash, ptr %hash.at
  %knows_all.next = and i64 %knows_all, %hash
  %k.next = add i64 %k, 1
  br label %next
done:
  ret i64 %knows_all
}

; The hash of the list's item, which is odd, or 0.
define internal i64 @describe(ptr %list, i64 %k, ptr %job, i32 %strided) {
entry:
  %small = alloca [4 x i32]
  %dtype.at = getelementptr i32, ptr %small, i64 1
  %device.at = getelementptr i32, ptr %small, i64 2
  %index.at = getelementptr i32, ptr %small, i64 3
  %dim.at = alloca i64
  %sizes.at = alloca ptr
  %strides.at = alloca ptr
  %address.at = alloca i64
  %offset.at = alloca i64
  %bytes.at = alloca i64
  %t = call ptr @handle(ptr %list, i64 %k)
  %is_other = icmp eq ptr %t, null
  br i1 %is_other, label %unknown, label %check_layout
check_layout:
  call i32 @fusedstep.get_layout(ptr %t, ptr %small)
  %layout = load i32, ptr %small
  %is_strided = icmp eq i32 %layout, %strided
  br i1 %is_strided, label %ask, label %unknown
ask:
  %e0 = call i32 @fusedstep.get_dtype(ptr %t, ptr %dtype.at)
  %e1 = call i32 @fusedstep.get_device_type(ptr %t, ptr %device.at)
  %e2 = call i32 @fusedstep.get_device_index(ptr %t, ptr %index.at)
  %e3 = call i32 @fusedstep.get_dim(ptr %t, ptr %dim.at)
  %e4 = call i32 @fusedstep.get_sizes(ptr %t, ptr %sizes.at)
  %e5 = call i32 @fusedstep.get_strides(ptr %t, ptr %strides.at)
  %e6 = call i32 @fusedstep.get_storage_offset(ptr %t, ptr %offset.at)
  %e7 = call i32 @fusedstep.get_storage_size(ptr %t, ptr %bytes.at)
  %f1 = or i32 %e0, %e1
  %f2 = or i32 %f1, %e2
  %f3 = or i32 %f2, %e3
  %f4 = or i32 %f3, %e4
  %f5 = or i32 %f4, %e5
  %f6 = or i32 %f5, %e6
  %f7 = or i32 %f6, %e7
  %answered = icmp eq i32 %f7, 0
  br i1 %answered, label %describe, label %unknown
describe:
  %is_neg = call zeroext i1 @fusedstep.is_neg(ptr %t)
  %is_conj = call zeroext i1 @fusedstep.is_conj(ptr %t)
  %is_lazy = or i1 %is_neg, %is_conj
  %lazy = zext i1 %is_lazy to i64
  %dim = load i64, ptr %dim.at
  %sizes = load ptr, ptr %sizes.at
  %strides = load ptr, ptr %strides.at
  %layout_and_dtype = load i64, ptr %small, align 4
  %device_and_index = load i64, ptr %device.at, align 4
  %twice_dim = shl i64 %dim, 1
  %dim_and_lazy = or i64 %twice_dim, %lazy
  %h1 = call i64 @mix(i64 1, i64 %layout_and_dtype)
  %h2 = call i64 @mix(i64 %h1, i64 %device_and_index)
  %h3 = call i64 @mix(i64 %h2, i64 %dim_and_lazy)
  br label %dimension
dimension:
  %d = phi i64 [0, %describe], [%d.next, %measure]
  %h = phi i64 [%h3, %describe], [%h5, %measure]
  %elements = phi i64 [1, %describe], [%elements.next, %measure]
  %is_empty = phi i1 [false, %describe], [%is_empty.next, %measure]
  %has_dimension = icmp slt i64 %d, %dim
  br i1 %has_dimension, label %measure, label %check_storage
measure:
  %size.at = getelementptr i64, ptr %sizes, i64 %d
  %size = load i64, ptr %size.at
  %stride.at = getelementptr i64, ptr %strides, i64 %d
  %stride = load i64, ptr %stride.at
  %h4 = call i64 @mix(i64 %h, i64 %size)
  %h5 = call i64 @mix(i64 %h4, i64 %stride)
  %last = sub i64 %size, 1
  %leap = mul i64 %last, %stride
  %elements.next = add i64 %elements, %leap
  %is_zero = icmp eq i64 %size, 0
  %is_empty.next = or i1 %is_empty, %is_zero
  %d.next = add i64 %d, 1
  br label %dimension
check_storage:
  %dtype = load i32, ptr %dtype.at
  %itemsize = call i64 @fusedstep.dtype_element_size(i32 %dtype)
  %offset = load i64, ptr %offset.at
  %bytes = load i64, ptr %bytes.at
  %end_element = add i64 %offset, %elements
  %needed = mul i64 %end_element, %itemsize
  %fits = icmp sle i64 %needed, %bytes
  %has_memory = or i1 %fits, %is_empty
  br i1 %has_memory, label %find, label %unknown
find:
  %e8 = call i32 @fusedstep.get_data_ptr(ptr %t, ptr %address.at)
  %has_address = icmp eq i32 %e8, 0
  %address = load i64, ptr %address.at
  br i1 %has_address, label %choose, label %unknown
choose:
  %locates = icmp ne ptr %job, null
  br i1 %locates, label %note, label %include
include:
  %with_address = call i64 @mix(i64 %h, i64 %address)
  br label %close
note:
  %fields = load %Job, ptr %job
  %addresses = extractvalue %Job %fields, 0
  %wants_look_only = icmp eq ptr %addresses, null
  br i1 %wants_look_only, label %close, label %write
write:
  %indices = extractvalue %Job %fields, 1
  %starts = extractvalue %Job %fields, 2
  %reaches = extractvalue %Job %fields, 3
  %ranges = extractvalue %Job %fields, 4
  %param_index.at = getelementptr i64, ptr %indices, i64 %k
  %param_index = load i64, ptr %param_index.at
  %target = getelementptr i64, ptr %addresses, i64 %param_index
  store i64 %address, ptr %target
  %extent = mul i64 %elements, %itemsize
  %end = add i64 %address, %extent
  br i1 %is_empty, label %close, label %search
search: ; for the last range that starts before the tensor's end
  %low = phi i64 [0, %write], [%low.next, %halve]
  %left = phi i64 [%ranges, %write], [%left.next, %halve]
  %is_open = icmp sgt i64 %left, 1
  br i1 %is_open, label %halve, label %compare
halve:
  %half = lshr i64 %left, 1
  %middle = add i64 %low, %half
  %start.at = getelementptr i64, ptr %starts, i64 %middle
  %start = load i64, ptr %start.at
  %is_before = icmp slt i64 %start, %end
  %low.next = select i1 %is_before, i64 %middle, i64 %low
  %left.next = sub i64 %left, %half
  br label %search
compare:
  %reach.at = getelementptr i64, ptr %reaches, i64 %low
  %reach = load i64, ptr %reach.at
  %may_overlap = icmp sgt i64 %reach, %address
  br i1 %may_overlap, label %unknown, label %close
close:
  %hash = phi i64 [%with_address, %include], [%h, %note], [%h, %write], [%h, %compare]
  %nonzero = or i64 %hash, 1
  ret i64 %nonzero
unknown:
  ret i64 0
}

@fusedstep.Tensor = external global i8
@fusedstep.Parameter = external global i8
@fusedstep.Updated = external global i8
declare void @llvm.prefetch.p0(ptr, i32, i32, i32)
declare i64 @fusedstep.PyList_Size(ptr)
declare ptr @fusedstep.PyList_GetItem(ptr, i64)
declare i32 @fusedstep.layout_strided()
declare i64 @fusedstep.dtype_element_size(i32)
declare i32 @fusedstep.get_layout(ptr, ptr)
declare i32 @fusedstep.get_dtype(ptr, ptr)
declare i32 @fusedstep.get_device_type(ptr, ptr)
declare i32 @fusedstep.get_device_index(ptr, ptr)
declare i32 @fusedstep.get_dim(ptr, ptr)
declare i32 @fusedstep.get_sizes(ptr, ptr)
declare i32 @fusedstep.get_strides(ptr, ptr)
declare i32 @fusedstep.get_storage_offset(ptr, ptr)
declare i32 @fusedstep.get_storage_size(ptr, ptr)
declare i32 @fusedstep.get_data_ptr(ptr, ptr)
declare zeroext i1 @fusedstep.is_neg(ptr)
declare zeroext i1 @fusedstep.is_conj(ptr)
declare zeroext i1 @fusedstep.is_inference(ptr)
declare void @fusedstep.bump_version(ptr)
