"""A producer and a consumer on two buffers: y = scale * x, with the next chunk loading while this one is scaled."""

import torch

from warploom import pipeline as pl

CHUNK = 4096  # floats
chunk = pl.Buffer("Chunk", 4 * CHUNK, stages=2)
producer, consumer = pl.Role("Producer"), pl.Role("Consumer", warps=4)
pipeline = pl.Pipeline("double buffer", pl.Steps(producer.loads(chunk), consumer.reads(chunk)))

SOURCE = """
constexpr int CHUNK = Chunk::BYTES / sizeof(float);

void produce(const Arguments& a, const Pipe& pipe) {
  Writer<Producer, Chunk> ring(pipe);
  for (i64 index = blockIdx.x; index < a.chunks; index += gridDim.x) {
    const auto slot = ring.acquire();
    slot.expect();
    slot.load(Bytes{a.x + index * CHUNK, Chunk::BYTES});
  }
  ring.finish(pipe);
}

void consume(const Arguments& a, const Pipe& pipe) {
  Reader<Consumer, Chunk> ring(pipe);
  for (i64 index = blockIdx.x; index < a.chunks; index += gridDim.x) {
    const auto slot = ring.wait();
    for (int i = Consumer::warp() * LANES + lane_index(); i < CHUNK; i += Consumer::WARPS * LANES)
      a.y[index * CHUNK + i] = a.scale * slot.data<Chunk, float>()[i];
    ring.release(slot);
  }
  ring.finish(pipe);
}

void run(const Arguments& a) {
  const Pipe pipe = start_pipeline();
  if (Consumer::is_mine()) Consumer::run([&] { consume(a, pipe); });
  else Producer::run([&] { if (Producer::elect()) produce(a, pipe); });
}
"""
PARAMETERS = {"x": torch.float32, "y": torch.float32, "chunks": int, "scale": float}
kernel = pl.Kernel("scale_chunks", SOURCE, PARAMETERS, pipeline=pipeline)

if __name__ == "__main__":
    plan = pipeline.plan()
    print(plan, *map(pl.check, plan.protocols()), sep="\n\n")
    print("\nptxas's complaints:", kernel.compile())
    if torch.cuda.is_available():
        x = torch.randn(1000 * CHUNK, device="cuda")
        y = torch.empty_like(x)
        kernel(100, x=x, y=y, chunks=1000, scale=3.0)
        print("y equals 3 x:", torch.equal(y, 3 * x))
