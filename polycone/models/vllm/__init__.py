"""Models that polycone serves with the user's own installation of vLLM."""
