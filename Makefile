.PHONY: demo test bench

demo:
	@ci/demo

test:
	@ci/test $(ARGS)

bench:
	@ci/bench $(ARGS)
