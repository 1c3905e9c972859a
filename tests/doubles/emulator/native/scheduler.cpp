// Runs blocks one after another. Each warp goes as far as it may before the next starts, which is the
// schedule most likely to expose a missing barrier.
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <ucontext.h>

#include <algorithm>

#include "scheduler.h"

EmuPlace emu_place;

namespace {

constexpr int WARP = 32, MAX_THREADS = 1024;
constexpr size_t STACK = 256 << 10;

// The built-in setjmp saves three words, where swapcontext makes a system call.
// Functions that jump are `noipa`, as the optimiser cannot see what happens before they come back.
using Context = void *[5];
enum State : char { NEW, READY, AT_BARRIER, AT_SHUFFLE, DONE };

struct Thread {
    Context start, resume;
    bool has_stack;
    EmuDim index;
    int site, line, lanes;
    unsigned long long sent, received;
};

Thread threads[MAX_THREADS];
State states[MAX_THREADS];
Context scheduler, launcher;
const EmuKernel *kernel;
const char *const *arguments;
int thread_count, current, step;
char error[256];

[[noreturn]] __attribute__((noipa)) void jump(Context to) { __builtin_longjmp(to, 1); }

__attribute__((noipa)) void transfer(Context from, Context to) {
    if (!__builtin_setjmp(from)) jump(to);
}

void select(int thread) {
    current = thread;
    emu_place.thread = threads[thread].index;
}

// A thread that never had to wait hands its stack to the next, so such kernels switch once a block.
[[noreturn]] __attribute__((noipa)) void run_threads() {
    for (;;) {
        kernel->run(arguments);
        bool waited = states[current] != NEW;
        states[current] = DONE;
        int next = current + step;
        if (waited || next < 0 || next >= thread_count) jump(scheduler);
        select(next);
    }
}

// `start` stays valid for good, so a launch that fails may simply abandon its fibers.
void fiber_main() {
    if (!__builtin_setjmp(threads[current].start)) jump(scheduler);
    run_threads();
}

__attribute__((noipa)) void make_stack() {
    static ucontext_t context;
    void *stack = mmap(nullptr, STACK, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (stack == MAP_FAILED) emu_fail("no memory for a fiber", 0);
    mprotect(stack, 4096, PROT_NONE);
    getcontext(&context);
    context.uc_stack.ss_sp = stack;
    context.uc_stack.ss_size = STACK - current % 64 * 320;  // Staggered, or all tops share a few cache sets.
    makecontext(&context, fiber_main, 0);
    threads[current].has_stack = true;
    if (!__builtin_setjmp(scheduler)) setcontext(&context);
}

void advance(int thread) {
    select(thread);
    if (states[thread] == NEW && !threads[thread].has_stack) make_stack();
    transfer(scheduler, states[thread] == NEW ? threads[thread].start : threads[thread].resume);
}

void wait_at(State state, int site, int line) {
    Thread &self = threads[current];
    states[current] = state;
    self.site = site;
    self.line = line;
    transfer(self.resume, scheduler);
}

// If any thread of the range waits in this state, all must, and at one place. Lets them go on.
bool release(int begin, int end, State state, const char *complaint) {
    int first = std::find(states + begin, states + end, state) - states;
    if (first == end) return false;
    for (int t = begin; t < end; t++) {
        if (t >= thread_count || states[t] != state || threads[t].site != threads[first].site) {
            select(first);
            emu_fail(complaint, threads[first].line);
        }
        states[t] = READY;
    }
    return true;
}

int in_order(int i, int count) { return step > 0 ? i : count - 1 - i; }

void run_warp(int begin) {
    for (;;) {
        for (int i = 0; i < WARP; i++) {
            int t = begin + in_order(i, WARP);
            if (states[t] == NEW || states[t] == READY) advance(t);
        }
        if (!release(begin, begin + WARP, AT_SHUFFLE, "a full-mask shuffle that some lanes do not reach")) return;
        for (int t = begin; t < begin + WARP; t++) threads[t].received = threads[t ^ threads[t].lanes].sent;
    }
}

void run_block() {
    int warps = (thread_count + WARP - 1) / WARP;
    memset(kernel->shared_begin, 0xff, kernel->shared_end - kernel->shared_begin);
    memset(states, DONE, warps * WARP);
    memset(states, NEW, thread_count);
    do {
        for (int i = 0; i < warps; i++) run_warp(in_order(i, warps) * WARP);
    } while (release(0, thread_count, AT_BARRIER, "a barrier that some threads do not reach"));
}

EmuDim unravel(unsigned long long i, EmuDim size) {
    return {unsigned(i % size.x), unsigned(i / size.x % size.y), unsigned(i / size.x / size.y)};
}

__attribute__((noipa)) void run_grid(EmuDim grid, EmuDim block) {
    emu_place.grid_size = grid;
    emu_place.block_size = block;
    thread_count = block.x * block.y * block.z;
    for (int t = 0; t < thread_count; t++) threads[t].index = unravel(t, block);
    unsigned long long blocks = 1ull * grid.x * grid.y * grid.z;
    for (unsigned long long i = 0; i < blocks; i++) {
        emu_place.block = unravel(step > 0 ? i : blocks - 1 - i, grid);
        run_block();
    }
}

constexpr int SIGNALS[] = {SIGSEGV, SIGBUS, SIGFPE};
struct sigaction former[NSIG];
pthread_t launching_thread;

void on_signal(int number) {
    if (pthread_equal(pthread_self(), launching_thread))
        emu_fail(number == SIGFPE ? "integer division by zero or overflow" : "illegal or misaligned address", 0);
    sigaction(number, &former[number], nullptr);  // Another thread's fault: it recurs under its own handler.
}

}  // namespace

void emu_fail(const char *what, int line) {
    int length = snprintf(error, sizeof error, "%s (block %u, thread %d", what, emu_place.block.x, current);
    snprintf(error + length, sizeof error - length, line ? ", line %d)" : ")", line);
    jump(launcher);
}

void emu_barrier(int site, int line) { wait_at(AT_BARRIER, site, line); }

unsigned long long emu_shuffle_xor(int site, int line, unsigned mask, unsigned long long bits, int lanes) {
    if (mask != ~0u || lanes < 0 || lanes >= WARP) emu_fail("only shuffles within a full warp are modelled", line);
    Thread &self = threads[current];
    self.sent = bits;
    self.lanes = lanes;
    wait_at(AT_SHUFFLE, site, line);
    return self.received;
}

// Gives null, or what went wrong.
extern "C" const char *emu_launch(const EmuKernel *entry, const EmuDim *sizes, const char *const *args,
                                  bool reverse, bool traps_signals) {
    kernel = entry;
    arguments = args;
    step = reverse ? -1 : 1;
    error[0] = 0;
    launching_thread = pthread_self();
    struct sigaction action = {};
    action.sa_handler = on_signal;
    action.sa_flags = SA_NODEFER;  // The handler never returns, so nothing would unblock the signal.
    if (traps_signals)
        for (int number : SIGNALS) sigaction(number, &action, &former[number]);
    if (!__builtin_setjmp(launcher)) run_grid(sizes[0], sizes[1]);
    if (traps_signals)
        for (int number : SIGNALS) sigaction(number, &former[number], nullptr);
    return error[0] ? error : nullptr;
}
