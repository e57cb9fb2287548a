"""Object storage, through fsspec. docs/remote.md says what users see of it."""
