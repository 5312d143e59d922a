"""Every exercise's self-check, by lab. A check returns if the answer is right, and raises `Wrong` with a hint if not.

Each compares the answer with the solution on seeded random inputs of several sizes, signs and ties, small ones first so
that a hint can show them. It passes the types that the lab will pass.
"""

from labkit import check_evolution, check_games, check_gradients, check_imitation, check_scaling, check_values

LABS = {
    4: [check_evolution.sample_population, check_evolution.refit, check_evolution.standard_error],
    5: [
        check_gradients.rewards_to_go,
        check_gradients.td_errors,
        check_gradients.advantages_from,
        check_gradients.clipped_objective,
    ],
    6: [check_scaling.throughput, check_scaling.speedup, check_scaling.leak_per_step],
    7: [check_values.q_target, check_values.epsilon_at, check_values.double_q_targets],
    8: [check_games.masked_chances, check_games.winning_move, check_games.outcome_shares],
    9: [check_imitation.steering, check_imitation.nearest_distance, check_imitation.corrections],
}
CHECKS = {check.__name__: check for checks in LABS.values() for check in checks}
