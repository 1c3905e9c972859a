/* The one thread pool of generated code, and the loop that runs a program's kernels on it.
 *
 * The caller works too, and chunks are claimed one at a time, so a worker that is asleep or has lost its
 * core delays nothing. Idle workers soon sleep, which leaves the cores to NumPy's own threads. */

#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <time.h>

typedef int (*kernel)(char *const *args, i64 chunk, char *scratch);

enum { SPIN_NANOSECONDS = 300000, SPINS_PER_YIELD = 64, MAX_THREADS = 1024 };

static struct {
    /* The unclaimed chunks: the first in the low half and the end in the high half. */
    _Alignas(64) _Atomic u64 range;
    _Alignas(64) _Atomic i64 unfinished;
    _Atomic int failed;
    /* Whoever has claimed a chunk may read these, since the job cannot end before that chunk does. */
    _Alignas(64) kernel function;
    char *const *args;
    i64 scratch_bytes;
} job;

static atomic_flag is_taken = ATOMIC_FLAG_INIT;
static _Atomic int sleepers;
static i64 workers;
static pthread_t roster[MAX_THREADS];
static int avoided_core = -1;
static pthread_mutex_t bed = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t alarm_clock = PTHREAD_COND_INITIALIZER;

static void relax(int spins) {
    if (spins % SPINS_PER_YIELD == 0) sched_yield();
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("yield");
#endif
}

static i64 now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec * 1000000000LL + time.tv_nsec;
}

static int has_work(u64 range) { return (u32)range < range >> 32; }

/* Working from opposite ends gives a thread much the same rows in each kernel, which its cache still holds. */
static i64 claim(int from_the_end) {
    u64 range = atomic_load(&job.range);
    while (has_work(range))
        if (atomic_compare_exchange_weak(&job.range, &range, from_the_end ? range - (1ULL << 32) : range + 1))
            return from_the_end ? (i64)(range >> 32) - 1 : (i64)(u32)range;
    return -1;
}

static void work_on(i64 chunk, char *scratch) {
    if (!scratch || job.function(job.args, chunk, scratch)) atomic_store(&job.failed, 1);
    atomic_fetch_sub(&job.unfinished, 1);
}

static void await_work(void) {
    const i64 deadline = now() + SPIN_NANOSECONDS;
    for (int spins = 1; !has_work(atomic_load(&job.range)); spins++) {
        relax(spins);
        if (spins % SPINS_PER_YIELD || now() < deadline) continue;
        pthread_mutex_lock(&bed);
        atomic_fetch_add(&sleepers, 1);
        if (!has_work(atomic_load(&job.range))) pthread_cond_wait(&alarm_clock, &bed);
        atomic_fetch_sub(&sleepers, 1);
        pthread_mutex_unlock(&bed);
        return;
    }
}

static void *serve(void *number) {
    char *scratch = 0;
    i64 capacity = 0;
    for (;;) {
        await_work();
        for (i64 chunk; (chunk = claim((size_t)number % 2)) >= 0;) {
            if (!scratch || capacity < job.scratch_bytes) {
                free(scratch);
                capacity = job.scratch_bytes / 64 * 64 + 64;
                scratch = aligned_alloc(64, capacity);
            }
            work_on(chunk, scratch);
        }
    }
    return 0;
}

static void hire(i64 wanted) {
    /* Signals stay with Python's threads. */
    sigset_t all, before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    while (workers < wanted && pthread_create(&roster[workers], 0, serve, (void *)(size_t)(workers + 1)) == 0) workers++;
    pthread_sigmask(SIG_SETMASK, &before, 0);
    avoided_core = -1;
}

/* Linux often wakes a worker on the core of its waker, and takes a second to move it to an idle one. */
static void keep_workers_off_this_core(void) {
#ifdef __linux__
    const int core = sched_getcpu();
    cpu_set_t cores;
    if (core == avoided_core || core < 0 || sched_getaffinity(0, sizeof cores, &cores)) return;
    avoided_core = core;
    CPU_CLR(core, &cores);
    for (i64 i = 0; i < workers && CPU_COUNT(&cores); i++) pthread_setaffinity_np(roster[i], sizeof cores, &cores);
#endif
}

static void start_over_in_child(void) {
    atomic_store(&job.range, 0);
    atomic_store(&sleepers, 0);
    atomic_flag_clear(&is_taken);
    workers = 0;
    bed = (pthread_mutex_t)PTHREAD_MUTEX_INITIALIZER;
    alarm_clock = (pthread_cond_t)PTHREAD_COND_INITIALIZER;
}

__attribute__((constructor)) static void prepare_for_fork(void) { pthread_atfork(0, 0, start_over_in_child); }

static int launch(kernel function, char *const *args, i64 chunks, char *scratch, i64 scratch_bytes, i64 threads) {
    int failed = 0;
    /* While another caller has the pool, this one works alone. */
    if (chunks == 1 || threads == 1 || atomic_flag_test_and_set(&is_taken)) {
        for (i64 chunk = 0; chunk < chunks; chunk++) failed |= function(args, chunk, scratch);
        return failed;
    }
    if (workers < threads - 1) hire(threads - 1);
    keep_workers_off_this_core();
    job.function = function;
    job.args = args;
    job.scratch_bytes = scratch_bytes;
    atomic_store(&job.failed, 0);
    atomic_store(&job.unfinished, chunks);
    atomic_store(&job.range, (u64)chunks << 32);
    if (atomic_load(&sleepers)) {
        pthread_mutex_lock(&bed);
        pthread_mutex_unlock(&bed);
        pthread_cond_broadcast(&alarm_clock);
    }
    for (i64 chunk; (chunk = claim(0)) >= 0;) work_on(chunk, scratch);
    for (int spins = 1; atomic_load(&job.unfinished); spins++) relax(spins);
    failed = atomic_load(&job.failed);
    atomic_flag_clear(&is_taken);
    return failed;
}

/* What follows the object's header in NumPy's `PyArrayObject`. */
struct array { char *address; int ndim; void *shape, *strides, *base, *dtype; int flags; };

enum { CONTIGUOUS_AND_ALIGNED = 0x101, FAILED = 1, NOT_PACKED = 2 };

struct program {
    i64 steps, places, inputs, threads, scratch_bytes, header_bytes;
    /* These are of Python's stable ABI. */
    const char *(*list_item)(void *list, i64 index);
    void *(*release_interpreter)(void);
    void (*resume_interpreter)(void *state);
    /* The scratch and then each step's arguments. The steps follow. */
    struct { i64 slot, offset; } place[];
};

struct step { i64 function, chunks, has_finish, count; };

static int run_steps(const struct program *program, char *scratch, char *const *args) {
    const struct step *step = (const void *)&program->place[program->places];
    for (i64 n = 0; n < program->steps; n++, args += step++->count) {
        const kernel function = (kernel)(size_t)step->function;
        if (launch(function, args, step->chunks, scratch, program->scratch_bytes, program->threads)) return FAILED;
        if (step->has_finish) function(args, -1, scratch);
    }
    return 0;
}

static const struct array *array_in(const struct program *program, void *slots, i64 slot) {
    return (const void *)(program->list_item(slots, slot) + program->header_bytes);
}

/* `slots` is a list of NumPy arrays: the workspace, the inputs, and others. Looking at them here costs nanoseconds; in
 * Python each would cost a microsecond. Other threads may run Python once that is done. */
int RT_KERNEL(const struct program *program, void *slots) {
    for (i64 slot = 1; slot <= program->inputs; slot++)
        if (~array_in(program, slots, slot)->flags & CONTIGUOUS_AND_ALIGNED) return NOT_PACKED;
    char **const addresses = malloc(program->places * sizeof *addresses);
    if (!addresses) return FAILED;
    for (i64 i = 0; i < program->places; i++)
        addresses[i] = array_in(program, slots, program->place[i].slot)->address + program->place[i].offset;
    void *const state = program->release_interpreter();
    const int failed = run_steps(program, addresses[0], addresses + 1);
    free(addresses);
    program->resume_interpreter(state);
    return failed;
}
