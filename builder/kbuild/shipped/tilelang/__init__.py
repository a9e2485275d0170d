"""What lowers TileLang kernels in the sandbox, and the headers of the code that is generated for them."""
