// Stands in for UBSan's runtime, so that a finding ends the launch and not the process.
#include "scheduler.h"

struct SourceLocation { const char *file; unsigned line, column; };

#define HANDLER(name, what) \
    extern "C" void __ubsan_handle_##name(const SourceLocation *at) { emu_fail(what, at->line); }

HANDLER(type_mismatch_v1_abort, "misaligned address")
HANDLER(out_of_bounds_abort, "index out of bounds")
HANDLER(add_overflow_abort, "signed overflow in an addition")
HANDLER(sub_overflow_abort, "signed overflow in a subtraction")
HANDLER(mul_overflow_abort, "signed overflow in a multiplication")
HANDLER(negate_overflow_abort, "signed overflow in a negation")
HANDLER(divrem_overflow_abort, "integer division by zero, or signed overflow in a division")
HANDLER(shift_out_of_bounds_abort, "shift count out of range")
HANDLER(missing_return, "a function ended without returning a value")
