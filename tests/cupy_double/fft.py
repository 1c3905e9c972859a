"""The functions of `cupy.fft` and its companions."""


def modules(gpu):
    """Members by module name. They are added to what those modules have already."""
    return {}
