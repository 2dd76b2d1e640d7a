"""The decoder, its description, its folders on disk, and generation."""
