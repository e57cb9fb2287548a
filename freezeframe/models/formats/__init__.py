"""Models on disk: our own folders, and the formats that we import."""
