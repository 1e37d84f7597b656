// What a translated kernel and the simulator know of each other. It is C, and includes nothing, so kernels build fast.
#pragma once
#ifdef __cplusplus
extern "C" {
#endif

// PTX's own names for its types.
typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned int u32;
typedef unsigned long u64;
typedef signed char s8;
typedef short s16;
typedef int s32;
typedef long s64;
typedef float f32;
typedef double f64;

// Why a thread has handed control back to the scheduler.
typedef enum { AT_MEMORY, AT_WARP, AT_BARRIER, AT_EXIT } Stop;

typedef struct {
  int position;  // where to go on: 0 is the start, and the places to stop at are numbered in the order of the text
  u32 id;
  u64 offer;    // this thread's part in an operation of the whole warp
  u64* offers;  // those of all 32 lanes, once all have stopped
  void* registers;
  char* local;  // the kernel's parameters, then local variables
} Thread;

typedef struct {
  u32 id[3], count[3];
} Grid;

typedef struct {
  u32 offset, size;
} Parameter;

typedef struct {
  const char* name;
  Stop (*run)(Thread*, const Grid*);
  u32 threads, registers, local_size;
  u32 parameter_count;
  const Parameter* parameters;
  const u8* tables;  // the module's constant data
  u32 tables_size;
} Kernel;

// These check an access and return where its bytes are. Local and shared addresses are offsets of 32 bits.
typedef enum { READ, WRITE, ATOMIC } Access;
void* sim_global(Thread* thread, u64 address, u32 size, Access access);
void* sim_generic(Thread* thread, u64 address, u32 size, Access access);
void* sim_local(Thread* thread, u64 address, u32 size, Access access);
void* sim_shared(Thread* thread, u64 address, u32 size, Access access);
void sim_trap(void);

// The instructions that are too long for one line of C.
typedef enum { ROUND_RN, ROUND_RZ, ROUND_RM, ROUND_RP } Rounding;
void sim_set_rounding(Rounding rounding);
f32 sim_canonical(f32 x);
f32 sim_flush(f32 x);
f64 sim_saturate(f64 x);
f64 sim_min(f64 a, f64 b);
f64 sim_max(f64 a, f64 b);
f32 sim_from_f16(u16 bits);
f32 sim_from_bf16(u16 bits);
u16 sim_to_f16(f64 x);
u16 sim_to_bf16(f64 x);
s64 sim_to_signed(f64 x, int bits);
u64 sim_to_unsigned(f64 x, int bits);
u64 sim_extract(u64 a, u32 start, u32 length, int bits, int is_signed);
u64 sim_insert(u64 field, u64 base, u32 start, u32 length, int bits);
u32 sim_permute(u32 a, u32 b, u32 selectors);
u32 sim_logic(u32 a, u32 b, u32 c, u32 table);

typedef enum { SHUFFLE_UP, SHUFFLE_DOWN, SHUFFLE_BFLY, SHUFFLE_IDX } Shuffle;
u32 sim_shuffle(Thread* thread, Shuffle mode, u32 lane, u32 limits);
u16* sim_matrix_element(Thread* thread, int matrix, int half, int transposed);

#ifdef __cplusplus
}
#endif
