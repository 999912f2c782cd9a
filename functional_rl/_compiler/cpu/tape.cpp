// Plays a recorded list of kernel calls and loops. tape.py describes the format.
#include <omp.h>

#include <atomic>
#include <cstdint>
#include <cstring>
#include <exception>
#include <memory>
#include <vector>

namespace {

enum Base { ZERO, SCRATCH, MEMBERS_SCRATCH, FIRST_TENSOR };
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

// A thread starts on the same rounds in every call, whose data its core's cache still holds, and then
// takes over from the far end what a slower thread has not begun.
template <typename Round>
void in_parallel(int64_t rounds, int64_t threads, const Round& play) {
    if (rounds == 1 || threads == 1) {
        for (int64_t round = 0; round < rounds; round++) play(round);
        return;
    }
    std::vector<std::atomic<bool>> taken(rounds);
    std::exception_ptr failure;
    const auto take = [&](int64_t round) {
        if (taken[round].load(std::memory_order_relaxed) || taken[round].exchange(true)) return;
        try {
            play(round);
        } catch (...) {
#pragma omp critical
            failure = std::current_exception();
        }
    };
#pragma omp parallel num_threads(threads)
    {
        const int64_t own = omp_get_thread_num(), all = omp_get_num_threads(), first = own * rounds / all;
        for (int64_t round = first; round < (own + 1) * rounds / all; round++) take(round);
        for (int64_t back = 1; back <= rounds; back++) take((first + rounds - back) % rounds);
    }
    if (failure) std::rethrow_exception(failure);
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
        in_parallel(rounds, threads, [&](int64_t round) {
            Player own = *this;
            own.bases[MEMBERS_SCRATCH] = scratch<MEMBERS_SCRATCH>(members_scratch_bytes);
            own.play_round(rows, body, round);
        });
        return body + word[3];
    }
};

// A tape with its tensors. A member's slice of each begins one stride after the last member's.
struct Play {
    const int64_t* words;
    int64_t tensors, rows, scratch_bytes, members_scratch_bytes;
    const int64_t *pointers, *strides;
};

void play_for(int64_t member, const int64_t* sequence, int64_t length, int64_t threads) {
    Player player{{}, {}, 0, threads};
    for (const int64_t* entry = sequence; entry < sequence + 2 * length; entry += 2) {
        const Play& play = *reinterpret_cast<const Play*>(entry[0]);
        player.members_scratch_bytes = play.members_scratch_bytes;
        player.bases.resize(FIRST_TENSOR + play.tensors + play.rows);
        player.bases[SCRATCH] = scratch<SCRATCH>(play.scratch_bytes);
        for (int64_t i = 0; i < play.tensors; i++)
            player.bases[FIRST_TENSOR + i] = play.pointers[i] + (member ? member * play.strides[i] : 0);
        for (int64_t time = 0; time < entry[1]; time++) player.play(play.words);
    }
}

struct UsingThreads {
    const int usual = omp_get_max_threads();
    explicit UsingThreads(int threads) { omp_set_num_threads(threads); }
    ~UsingThreads() { omp_set_num_threads(usual); }
};

}  // namespace

// The sequence has `length` pairs of a Play's address and how many times to play it.
extern "C" void kernel(const int64_t* sequence, int64_t length, int64_t members, int64_t threads) {
    const UsingThreads using_threads(threads);
    in_parallel(members, threads, [&](int64_t member) { play_for(member, sequence, length, threads); });
}
