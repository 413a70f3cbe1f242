"""DeepSpeed's InputStorage, which records a graph's inputs for DeepCompile."""

from originals import load_original

from tensorlaws import RecorderSubject

input_storage = RecorderSubject(
    name="deepspeed_input_storage",
    make=load_original("deepspeed.compile.input_storage").InputStorage,
)
