"""Stores of wheels: where bytes are kept, the catalogs, and the pages that are made from them."""
