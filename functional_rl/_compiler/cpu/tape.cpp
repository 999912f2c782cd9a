// Plays a recorded list of kernel calls, once for each member. tape.py describes the format.
#include <Python.h>
#include <omp.h>

#include <cstdint>
#include <exception>
#include <memory>
#include <vector>

namespace {

// Every tape shares its thread's scratch memory, which therefore stays in the cache.
int64_t scratch(int64_t bytes) {
    struct alignas(64) Line { char bytes[64]; };
    thread_local std::unique_ptr<Line[]> memory;
    thread_local int64_t held = 0;
    if (bytes > held) {
        memory.reset();
        held = 0;
        memory.reset(new Line[bytes / sizeof(Line) + 1]);
        held = bytes;
    }
    return reinterpret_cast<int64_t>(memory.get());
}

void play(const int64_t* word, const std::vector<int64_t>& bases) {
    std::vector<int64_t> arguments;
    while (*word) {
        const auto function = reinterpret_cast<void (*)(const int64_t*)>(*word++);
        arguments.resize(*word++);
        for (int64_t& argument : arguments) {
            argument = bases[word[0]] + word[1];
            word += 2;
        }
        function(arguments.data());
    }
}

}  // namespace

extern "C" void kernel(const int64_t* tape, const int64_t* pointers, const int64_t* strides, int64_t count,
                       int64_t scratch_bytes, int64_t members, int64_t threads) {
    std::exception_ptr failure;
    const auto play_member = [&](int64_t member) {
        try {
            std::vector<int64_t> bases{0, scratch(scratch_bytes)};
            for (int64_t i = 0; i < count; i++) bases.push_back(pointers[i] + member * strides[i]);
            play(tape, bases);
        } catch (...) {
#pragma omp critical
            failure = std::current_exception();
        }
    };
    PyThreadState* python = PyEval_SaveThread();
    if (members == 1) {
        play_member(0);
    } else {
#pragma omp parallel for schedule(dynamic) num_threads(threads)
        for (int64_t member = 0; member < members; member++) play_member(member);
    }
    PyEval_RestoreThread(python);
    if (failure) std::rethrow_exception(failure);
}
