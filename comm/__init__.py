"""What crosses a wire: messages, HTTP calls, ring links and tensor channels."""
