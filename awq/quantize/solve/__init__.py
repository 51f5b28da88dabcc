"""The mathematics. `block.solve_block` is the way in."""
