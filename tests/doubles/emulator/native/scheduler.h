// What a kernel's library and the scheduler know of each other.
#pragma once

struct EmuDim { unsigned x, y, z; };
struct EmuPlace { EmuDim thread, block, block_size, grid_size; };

struct EmuKernel {
    void (*run)(const char *const *args);
    char *shared_begin, *shared_end;
    int count;
    const int *widths;
};

#pragma GCC visibility push(default)
extern "C" {
extern EmuPlace emu_place;
// `site` tells apart the calls in a source, even those on one line.
void emu_barrier(int site, int line);
unsigned long long emu_shuffle_xor(int site, int line, unsigned mask, unsigned long long bits, int lanes);
[[noreturn]] void emu_fail(const char *what, int line);
}
#pragma GCC visibility pop
