"""Users' ops, which a file holds by name."""

from collections.abc import Sequence
from typing import Any

from tensorrt_lite._base.shapes import Spec
from tensorrt_lite._core.op import Params
from tensorrt_lite._core.schema import require_alike
from tensorrt_lite._extension.definition import read_specs
from tensorrt_lite._extension.library import DEFINED
from tensorrt_lite._extension.user_op import Options, UserOp
from tensorrt_lite._ir.graph import Symbol
from tensorrt_lite._saving.fields import need
from tensorrt_lite.errors import ArgumentTypeError, FormatError, NotFoundError

_ADJOINT = ".adjoint"


def checked_user_op(
    name: str, keywords: dict[str, Any], inputs: Sequence[Symbol], outputs: Sequence[Spec]
) -> tuple[UserOp, Params]:
    """The registered op and its params, provided that its `like` agrees with the stored shapes and dtypes."""
    own_name = name.removesuffix(_ADJOINT)
    if own_name not in DEFINED:
        raise NotFoundError(
            f"This function uses the op {own_name!r}, which is not registered. Call define_op or load_library first."
        )
    defined = DEFINED[own_name].op
    op, given, wanted = defined._op, [Spec(x.shape, x.dtype) for x in inputs], list(outputs)
    if name != own_name:
        need(op.adjoint is not None, "the op that is registered under this name has no adjoint")
        need(given and len(wanted) == 1, "an adjoint has an input, and one output")
        # It takes what the op gives, and gives what the op takes first.
        op, given, wanted = op.adjoint, [*wanted, *given[1:]], given[:1]
    try:
        options = Options(name, keywords)
    except ArgumentTypeError as error:
        raise FormatError(str(error)) from None
    need(given or defined._like, "it has no input for its result to be like")
    try:
        specs, is_single = read_specs(name, defined._like(*given, **options.keywords) if defined._like else given[0])
    except Exception as error:
        raise FormatError(f"the registered op's like raised {type(error).__name__}: {error}") from None
    require_alike("results that the registered op's like gives", specs, wanted)
    need(op.adjoint is None or (is_single and given), "an op with an adjoint has an input, and one output")
    return op, {"options": options, "specs": tuple(outputs), "is_single": is_single}
