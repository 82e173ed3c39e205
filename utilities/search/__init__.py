"""The search: it reads the vendors and the claims, applies the policy, and holds what it gets."""
