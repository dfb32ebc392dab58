"""The two modules that register warploom with another library when they are imported."""
