"""Files that the kernels backend adds to a build.toml project."""
