"""Ask a target, grade its answers, and compute rates."""
