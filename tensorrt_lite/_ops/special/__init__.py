"""The primitives behind `tensorrt_lite.special`. They compute in single or double precision."""
