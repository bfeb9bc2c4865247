"""Infrastructure: the cache, atomic files, devices, progress bars and errors."""
