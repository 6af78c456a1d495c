"""Device-neutral passes on a functionalized ATen graph. `pipeline.fuse_graph` runs them all."""
