def plan_linear(call, device):
    raise NotImplementedError


def every_kernel(call, device):
    raise NotImplementedError
