"""A whole layer of routed experts, from the router's choices to the combined output."""
