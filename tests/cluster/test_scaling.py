from moeray.cluster.scaling import QUEUE_SECONDS, Autoscaler, Load, Scaling

ROWS, QUEUED, IDLE = 8, Load(running=8, waiting=1), Load()


def changes(*phases, scaling=Scaling(min_engines=1, max_engines=3, scale_down_seconds=60)):  # noqa: B008
    """Each phase is (seconds, engines, the loads of those that are ready). Returns (second, change) pairs."""
    autoscaler = Autoscaler(scaling)
    seconds = [phase[1:] for phase in phases for _ in range(int(phase[0]))]
    return [(now, change) for now, each in enumerate(seconds) if (change := autoscaler.change(now, *each, ROWS))]


def test_a_lasting_queue_adds_one_engine_at_a_time_up_to_the_most():
    assert changes((QUEUE_SECONDS + 1, 1, [QUEUED]), (100, 2, [QUEUED])) == [(QUEUE_SECONDS, 1)]
    assert changes((100, 3, [QUEUED] * 3)) == []


def test_bursts_add_none():
    assert changes(*[(QUEUE_SECONDS - 1, 1, [QUEUED]), (1, 1, [IDLE])] * 5) == []


def test_an_engine_goes_when_the_others_would_be_half_full_for_long_enough():
    assert changes((70, 2, [Load(2), Load(2)])) == [(60, -1)]
    assert changes((70, 2, [Load(3), Load(2)])) == []
    assert changes((70, 2, [Load(1, kv_usage=0.6), IDLE])) == []
    assert changes((50, 2, [IDLE] * 2), (3, 2, [QUEUED, IDLE]), (50, 2, [IDLE] * 2)) == []
    assert changes((70, 1, [IDLE])) == []


def test_an_engine_that_the_cluster_has_no_room_for_is_given_up_with_the_queue():
    assert changes((70, 2, [IDLE])) == [(60, -1)]


def test_a_fixed_number_stays():
    assert changes((400, 2, [QUEUED] * 2), (400, 2, [IDLE] * 2), scaling=Scaling(num_engines=2)) == []


def test_arrivals_that_wait_for_a_step_keep_no_engine():
    assert changes(*[(6, 2, [Load(1), IDLE]), (1, 2, [Load(1, waiting=1), IDLE])] * 10) == [(60, -1)]
