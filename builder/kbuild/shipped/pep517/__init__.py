"""What runs around a project's own build, in the sandbox. Each reads settings.json beside it."""
