from shoal.rundir import requests


def test_a_request_reaches_its_own_launch_once(tmp_path):
    requests.send(tmp_path, 1, {"stop": True})
    requests.send(tmp_path, 2, {"resize": 3})
    assert [requests.receive(tmp_path, 2) for _ in range(2)] == [[{"resize": 3}], []]
