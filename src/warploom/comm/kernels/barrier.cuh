// A call that is nothing but its handshake.
#include "comm/kernels/block_comm.cuh"

extern "C" __global__ __launch_bounds__(THREADS, 1) void barrier(const __grid_constant__ Arguments a) {
  BlockComm comm(a);
  comm.handshake({a.call, a.bytes}, a.bytes, false);
  comm.finish();
}
