import numpy as np

import opstep
from tests.programs import diamond


def test_a_function_without_a_signature_can_stand_in_for_an_op():
    session = opstep.debug(*diamond())
    session.set_op("deep", function=max)
    session.cont()
    np.testing.assert_array_equal(session.outputs["y"], [9, 39])
