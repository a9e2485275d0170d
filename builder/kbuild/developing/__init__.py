"""The work of `kbuild develop`: an editable install, and what editors need."""
