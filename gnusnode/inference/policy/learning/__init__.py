"""EGGROLL, consensus on a candidate policy, its evaluation and its rollout."""
