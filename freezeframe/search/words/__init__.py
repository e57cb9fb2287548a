"""What is said and written in an index's videos: reading it, finding it, and weighing it beside the picture."""
