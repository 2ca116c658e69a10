"""From finished episodes to the inputs of TRL's loss, with the checks of each step. Replay uses the same functions."""
