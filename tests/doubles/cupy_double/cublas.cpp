// cuBLAS's entry points with their real signatures. Each hands its arguments to the double as integers.
using Word = long long;
using Handle = void *;

void (*double_receiver)(const char *name, const Word *args, int count, int *status);

template <class... T> static int forward(const char *name, T... args) {
    const Word words[] = {(Word)args...};
    int status = 14;  // CUBLAS_STATUS_INTERNAL_ERROR, which stands if the double raises.
    double_receiver(name, words, sizeof...(T), &status);
    return status;
}

extern "C" {

int cublasCreate_v2(Handle *handle) { return forward("create", handle); }
int cublasDestroy_v2(Handle handle) { return forward("destroy", handle); }
int cublasSetStream_v2(Handle handle, void *stream) { return forward("set_stream", handle, stream); }
int cublasSetMathMode(Handle handle, int mode) { return forward("set_math_mode", handle, mode); }

int cublasSetWorkspace_v2(Handle handle, void *workspace, unsigned long size) {
    return forward("set_workspace", handle, workspace, size);
}

int cublasGemmEx(Handle handle, int transa, int transb, int m, int n, int k, const void *alpha,
                 const void *a, int a_type, int lda, const void *b, int b_type, int ldb, const void *beta,
                 void *c, int c_type, int ldc, int compute, int algo) {
    return forward("gemm", handle, false, transa, transb, m, n, k, alpha, a, a_type, lda, 0, b, b_type, ldb, 0,
                   beta, c, c_type, ldc, 0, 1, compute, algo);
}

int cublasGemmStridedBatchedEx(Handle handle, int transa, int transb, int m, int n, int k, const void *alpha,
                               const void *a, int a_type, int lda, Word stride_a,
                               const void *b, int b_type, int ldb, Word stride_b, const void *beta,
                               void *c, int c_type, int ldc, Word stride_c, int batch, int compute, int algo) {
    return forward("gemm", handle, true, transa, transb, m, n, k, alpha, a, a_type, lda, stride_a,
                   b, b_type, ldb, stride_b, beta, c, c_type, ldc, stride_c, batch, compute, algo);
}

}
