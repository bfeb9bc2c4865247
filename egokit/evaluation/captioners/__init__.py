"""The captioners of the registry. Each combines a reference selector with a generator."""
