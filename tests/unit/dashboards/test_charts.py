import math

from shoal_dashboards.report.charts import Chart, Series


def test_a_long_curve_is_downsampled_without_losing_a_spike():
    losses = {4321: 9.0, 8765: -9.0, 5: math.nan}
    curve = [(step, losses.get(step, 1.0)) for step in range(20_000)]
    [[drawn]] = [s.runs for s in Chart("", "step", (0, 20_000), [Series("", [curve])]).series]
    assert len(drawn) < 1500
    assert [point for point in drawn if point[1] != 1] == [(4321, 9.0), (8765, -9.0)]
