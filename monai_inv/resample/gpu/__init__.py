"""The Triton executor. Of its modules, only `availability` can be imported without Triton."""
