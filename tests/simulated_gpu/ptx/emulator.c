/* Runs every thread of a launch and validates each memory access. Compiled after emulator.h.
 *
 * Programs run sequentially, as do a program's warps between two barriers. Races are detected from each element's
 * last reader and writer, so detection does not depend on that order. The lanes of a warp are assumed to run in
 * lockstep.
 */

#include <setjmp.h>
#include <stdlib.h>
#include <string.h>

enum { WARP_SIZE = 32, NONE = 0, MULTIPLE = -1, POISON = 0xff };

typedef struct {
    s32 program; /* 1-based; 0 is NONE */
    u16 barrier_count;
    s16 warp;
} Accessor;

typedef struct {
    Accessor writer;
    Accessor reader;
} AccessHistory;

Launch *launch;
u32 program_id[3];

static Accessor current;
static AccessHistory **histories; /* indexed by region, then element */
static u8 *shared;
static jmp_buf fault_handler;

static void raise_fault(const char *fault, int instruction) {
    launch->fault = fault;
    launch->fault_instruction = instruction;
    longjmp(fault_handler, 1);
}

static int is_other_program(Accessor earlier) {
    return earlier.program != NONE && earlier.program != current.program;
}

static int is_unsynchronised_warp(Accessor earlier) {
    return earlier.program == current.program && earlier.barrier_count == current.barrier_count &&
           earlier.warp != current.warp;
}

static void check_for_race(Accessor earlier, int instruction) {
    if (is_other_program(earlier)) raise_fault("race between programs", instruction);
    if (is_unsynchronised_warp(earlier)) raise_fault("race between warps", instruction);
}

static void record_access(AccessHistory *history, AccessType access_type, int instruction) {
    check_for_race(history->writer, instruction);
    if (access_type == WRITE) {
        check_for_race(history->reader, instruction);
        history->writer = current;
    } else if (is_other_program(history->reader)) {
        history->reader.program = MULTIPLE;
    } else if (is_unsynchronised_warp(history->reader)) {
        history->reader.warp = MULTIPLE;
    } else {
        history->reader = current;
    }
}

/* Atomic updates do not race with each other, so they are recorded as reads. */
void *access_global(Thread *thread, u64 address, int size, AccessType access_type, int instruction) {
    if (address % size) raise_fault("misaligned access", instruction);
    for (u64 i = 0; i < launch->region_count; i++) {
        Region *region = &launch->regions[i];
        if (address < region->start || address >= region->stop || size > region->stop - address) continue;
        AccessHistory *history = &histories[i][(address - region->start) / region->element_size];
        for (int offset = 0; offset < size; offset += region->element_size)
            record_access(history++, access_type, instruction);
        region->written |= access_type != READ;
        return (void *)address;
    }
    raise_fault("access out of bounds", instruction);
}

void *access_shared(u32 address, int size, int instruction) {
    if (address % size) raise_fault("misaligned access", instruction);
    if ((u64)address + size > launch->shared_bytes) raise_fault("access out of bounds", instruction);
    return shared + address;
}

/* Return the element in `half` of this lane's register. Lane 8 * matrix + row has published that row's address. */
u16 *get_matrix_element(Thread *thread, int matrix, int half, int transposed, int instruction) {
    int row_index = thread->lane / 4;
    int column_index = thread->lane % 4 * 2 + half;
    u32 row_address = thread->warp_values[8 * matrix + (transposed ? column_index : row_index)];
    u16 *row = access_shared(row_address, 16, instruction);
    return &row[transposed ? row_index : column_index];
}

/* Run a warp to its next barrier or its end. Lane 0 runs last: of lanes that share a value, the first one stores it. */
static YieldReason run_warp(Thread *lanes) {
    YieldReason reason;
    do {
        reason = launch->run_thread(&lanes[WARP_SIZE - 1]);
        for (int lane = WARP_SIZE - 2; lane >= 0; lane--) {
            if (launch->run_thread(&lanes[lane]) != reason || lanes[lane].resume_at != lanes[WARP_SIZE - 1].resume_at)
                raise_fault("warp exchange or barrier not reached by all lanes", -1);
        }
        for (int lane = 0; lane < WARP_SIZE; lane++) lanes->warp_values[lane] = lanes[lane].published_value;
    } while (reason == AT_EXCHANGE);
    return reason;
}

static void run_program(Thread *threads) {
    YieldReason reason;
    for (u64 id = 0; id < launch->warp_count * WARP_SIZE; id++) threads[id].resume_at = 0;
    memset(shared, POISON, launch->shared_bytes);
    current.barrier_count = 0;
    do {
        current.warp = 0;
        reason = run_warp(threads);
        for (current.warp = 1; current.warp < launch->warp_count; current.warp++) {
            Thread *lanes = &threads[current.warp * WARP_SIZE];
            if (run_warp(lanes) != reason || lanes->resume_at != threads->resume_at)
                raise_fault("barrier not reached by all warps", -1);
        }
        current.barrier_count++;
    } while (reason == AT_BARRIER);
}

static void run_grid(Thread *threads) {
    u64 *grid = launch->grid;
    for (u64 program = 0; program < grid[0] * grid[1] * grid[2]; program++) {
        program_id[0] = program % grid[0];
        program_id[1] = program / grid[0] % grid[1];
        program_id[2] = program / grid[0] / grid[1];
        current.program = program + 1;
        run_program(threads);
    }
}

void run_launch(Launch *requested) {
    launch = requested;
    u64 thread_count = launch->warp_count * WARP_SIZE;
    u64 register_bytes = thread_count * launch->register_count * sizeof(Value);
    Value *registers = memset(malloc(register_bytes), POISON, register_bytes);
    Thread threads[thread_count];
    u64 warp_values[launch->warp_count][WARP_SIZE];
    for (u64 id = 0; id < thread_count; id++) {
        threads[id] = (Thread){&registers[id * launch->register_count], .id = id, .lane = id % WARP_SIZE};
        threads[id].warp_values = warp_values[id / WARP_SIZE];
    }
    shared = malloc(launch->shared_bytes);
    histories = malloc(launch->region_count * sizeof(AccessHistory *));
    for (u64 i = 0; i < launch->region_count; i++) {
        Region *region = &launch->regions[i];
        histories[i] = calloc((region->stop - region->start) / region->element_size + 1, sizeof(AccessHistory));
    }

    if (!setjmp(fault_handler)) run_grid(threads);

    for (u64 i = 0; i < launch->region_count; i++) free(histories[i]);
    free(histories);
    free(shared);
    free(registers);
}
