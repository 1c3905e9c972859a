.PHONY: demo test test-core test-all test-models bench test-gpu bench-gpu

demo:
	@ci/demo

test:
	@ci/test --sample $(ARGS)

# The tests that need no Ray, PyTorch, moto or CuPy, in a small environment of their own.
test-core:
	@ci/test-core $(ARGS)

test-all:
	@ci/test $(ARGS)

# This one downloads two pretrained models.
test-models:
	@ci/test-models $(ARGS)

bench:
	@ci/bench $(ARGS)

# These two use the packages that are installed already, and need no network.
test-gpu:
	@ci/test-gpu $(ARGS)

bench-gpu:
	@ci/bench-gpu $(ARGS)
