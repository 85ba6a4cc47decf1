"""What `Bridge.sample` does: draw weighted paths until they can be trusted, and return `Samples`."""
