"""Named datasets: their manifests, their downloads and their readers."""
