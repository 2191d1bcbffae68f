/* Declarations shared by translated kernels and emulator.c. executable.py mirrors Region and Launch. */

#include <fenv.h>
#include <float.h>
#include <math.h>
#include <stdint.h>

typedef uint8_t u8, b8, pred;
typedef uint16_t u16, b16;
typedef uint32_t u32, b32;
typedef uint64_t u64, b64;
typedef unsigned __int128 u128;
typedef int8_t s8;
typedef int16_t s16;
typedef int32_t s32;
typedef int64_t s64;
typedef __int128 s128;
typedef float f32;
typedef double f64;

/* A register, readable as any PTX type. */
typedef union {
    u64 u64, b64;
    u32 u32, b32;
    u16 u16, b16;
    u8 u8, b8, pred;
    s64 s64;
    s32 s32;
    s16 s16;
    s8 s8;
    f64 f64;
    f32 f32;
} Value;

#define LITERAL(bits) ((Value){.u64 = bits##ull})

typedef enum { FINISHED, AT_EXCHANGE, AT_BARRIER } YieldReason;
typedef enum { READ, WRITE, ATOMIC } AccessType;

typedef struct {
    Value *registers;
    int resume_at;
    int id;
    int lane;
    u64 published_value; /* this lane's input to a warp exchange */
    u64 *warp_values;    /* all 32 lanes' inputs to the last exchange */
} Thread;

/* Return from the kernel coroutine. Its switch statement resumes at this line on the next call. */
#define YIELD(reason) thread->resume_at = __LINE__; return reason; case __LINE__:

/* An address range of the launch's tensor arguments. */
typedef struct {
    u64 start;
    u64 stop;
    u64 element_size;
    u64 written; /* output: whether the kernel wrote to it */
} Region;

typedef struct {
    YieldReason (*run_thread)(Thread *);
    u64 register_count;
    u64 warp_count;
    u64 shared_bytes;
    u64 grid[3];
    u64 *parameters;
    Region *regions;
    u64 region_count;
    const char *fault;     /* output: the first fault, which aborts the launch */
    s64 fault_instruction; /* -1 if no single instruction caused it */
} Launch;

extern Launch *launch;
extern u32 program_id[3];

void *access_global(Thread *thread, u64 address, int size, AccessType access_type, int instruction);
void *access_shared(u32 address, int size, int instruction);
u16 *get_matrix_element(Thread *thread, int matrix, int half, int transposed, int instruction);

static inline u32 min_u32(u32 x, u32 limit) { return x < limit ? x : limit; }

static inline f32 flush_to_zero(f32 x) { return fabsf(x) < FLT_MIN ? copysignf(0, x) : x; }

static inline f64 keep_upper_word(f64 x) { return (Value){.u64 = (Value){.f64 = x}.u64 >> 32 << 32}.f64; }

static inline f32 from_bfloat16(u16 x) { return (Value){.u32 = (u32)x << 16}.f32; }

/* Round to nearest, ties to even. */
static inline u32 to_bfloat16(f32 x) {
    u32 bits = (Value){.f32 = x}.u32;
    return isnan(x) ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

/* prmt: each of four nibbles selects one of eight bytes, or replicates that byte's sign if its top bit is set. */
static inline u32 permute_bytes(u32 low, u32 high, u32 nibbles) {
    u64 bytes = (u64)high << 32 | low;
    u32 result = 0;
    for (int i = 0; i < 4; i++) {
        int nibble = nibbles >> 4 * i & 15;
        s8 byte = bytes >> 8 * (nibble & 7);
        result |= (u32)(u8)(nibble & 8 ? byte >> 7 : byte) << 8 * i;
    }
    return result;
}
