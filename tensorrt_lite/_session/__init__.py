"""TensorFlow's `Graph`, which a user builds op by op or a `Program` shows, and `Session`, which runs parts of one."""
