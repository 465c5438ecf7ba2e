from gpucomm._transport.endpoint import Endpoint
from gpucomm._transport.legs import Pending

def send_attachment(private: Endpoint, spec: object, dest: int, tag: int) -> Pending: ...
