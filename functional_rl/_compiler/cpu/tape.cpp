// Plays a recorded list of kernel calls and loops. tape.py describes the format.
#include <omp.h>

#include <cstdint>
#include <cstring>
#include <exception>
#include <memory>
#include <vector>

namespace {

enum Base { ZERO, SCRATCH, MEMBERS_SCRATCH };
enum Instruction { END, COPY, REPEAT };

// Every tape shares its thread's scratch memory, which therefore stays in the cache.
template <Base>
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

struct Player {
    std::vector<int64_t> bases, arguments;
    int64_t members_scratch_bytes, threads;

    int64_t value(const int64_t* word) const { return bases[word[0]] + word[1]; }

    void play(const int64_t* word) {
        while (const int64_t instruction = *word++) {
            if (instruction == REPEAT) {
                word = repeat(word);
            } else if (instruction == COPY) {
                const auto to = reinterpret_cast<void*>(value(word)), from = reinterpret_cast<void*>(value(word + 2));
                if (const int64_t bytes = value(word + 4)) std::memcpy(to, from, bytes);
                word += 6;
            } else {
                const size_t count = *word++;
                if (arguments.size() < count) arguments.resize(count);
                for (size_t i = 0; i < count; i++, word += 2) arguments[i] = value(word);
                reinterpret_cast<void (*)(const int64_t*)>(instruction)(arguments.data());
            }
        }
    }

    void play_round(const int64_t* rows, const int64_t* body, int64_t round) {
        for (const int64_t* row = rows; row < body; row += 4) bases[row[0]] = value(row + 1) + round * row[3];
        play(body);
    }

    const int64_t* repeat(const int64_t* word) {
        const int64_t rounds = word[0], parallel = word[1], *rows = word + 4, *body = rows + 4 * word[2];
        if (!parallel) {
            for (int64_t round = 0; round < rounds; round++) play_round(rows, body, round);
            return body + word[3];
        }
        std::exception_ptr failure;
#pragma omp parallel for schedule(dynamic) num_threads(threads)
        for (int64_t round = 0; round < rounds; round++) {
            try {
                Player own = *this;
                own.bases[MEMBERS_SCRATCH] = scratch<MEMBERS_SCRATCH>(members_scratch_bytes);
                own.play_round(rows, body, round);
            } catch (...) {
#pragma omp critical
                failure = std::current_exception();
            }
        }
        if (failure) std::rethrow_exception(failure);
        return body + word[3];
    }
};

}  // namespace

extern "C" void kernel(const int64_t* tape, const int64_t* pointers, int64_t tensors, int64_t rows,
                       int64_t scratch_bytes, int64_t members_scratch_bytes, int64_t threads) {
    Player player{{0, scratch<SCRATCH>(scratch_bytes), 0}, {}, members_scratch_bytes, threads};
    player.bases.insert(player.bases.end(), pointers, pointers + tensors);
    player.bases.resize(player.bases.size() + rows);
    player.play(tape);
}
