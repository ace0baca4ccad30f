// The card's rate of exponentials: four independent chains a thread, with no memory traffic.
__device__ float exp2_of_minus(float x) {
  float y;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(-x));
  return y;
}

extern "C" __global__ void exponentials(float* out, int steps) {
  float a = threadIdx.x * 0.01f, b = a + 0.1f, c = a + 0.2f, d = a + 0.3f;
  for (int step = 0; step < steps; ++step) {
    a = exp2_of_minus(a);
    b = exp2_of_minus(b);
    c = exp2_of_minus(c);
    d = exp2_of_minus(d);
  }
  out[blockIdx.x * blockDim.x + threadIdx.x] = a + b + c + d;
}
