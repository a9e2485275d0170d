"""The kernels backend, which builds a project that Hugging Face's build.toml describes."""
