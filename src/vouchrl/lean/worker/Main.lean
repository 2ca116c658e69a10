import Fork
import Judge

/-!
The fast worker. It imports the modules named by its arguments, and then answers each line of JSON with one.

Each candidate is elaborated in a fork, which sends back declarations. The verdict is reached here, out of its reach.
-/
open Lean Vouch

/-- What the kernel may spend on a declaration that no fork has checked: about a second. -/
def uncheckedHeartbeats : USize := 20_000_000

def replay (imports : Environment) (declarations : Array Declaration) (checked : Bool) : AuditM ConstMap := do
  let mut env := imports.toKernelEnv
  for declaration in declarations do
    match env.addDeclCore (if checked then 0 else uncheckedHeartbeats) 0 declaration none with
    | .ok next => env := next
    | .error (.unknownConstant _ name) => throw ⟨"kernel_error", s!"{name} is unknown or unsafe"⟩
    | .error (.other message) => throw ⟨"kernel_error", message⟩
    | .error _ => throw ⟨"kernel_error", s!"the kernel refuses {namesOf declaration}"⟩
  return env.constants

/-- Whatever Lean sets up at first use is set up here once, and not in every fork. -/
def warmUp := "
theorem warm₁ (a b : Nat) (xs : List Nat) : a + b + a = 2 * a + b ∧ (xs ++ []).length = xs.length := by
  refine ⟨by omega, ?_⟩
  induction xs with
  | nil => rfl
  | cons x xs ih => simp
theorem warm₂ (a b : Int) (h : a < b) : a + 1 ≤ b ∧ 2 + 2 = 4 := ⟨by grind, by decide⟩
def warm₃ : Nat → Nat | 0 => 0 | n + 1 => warm₃ n + 1
theorem warm₄ (n : Nat) : warm₃ n = n := by induction n <;> simp_all [warm₃] <;> rw [Nat.add_comm]"

/-- The index of the library costs seconds, so it is built only once a candidate searches. -/
def warmUpSearch := "theorem warm (a b : Nat) : a * b = b * a := by exact?"

unsafe def main (modules : List String) : IO UInt32 := do
  let (input, output) := (← IO.getStdin, ← IO.getStdout)
  discard (IO.setStdout (← IO.getStderr))
  Fork.start
  Vouch.Compiler.install
  Steps.install
  searchPathRef.set (System.SearchPath.parse ((← IO.getEnv "LEAN_PATH").getD ""))
  enableInitializersExecution
  let imports := ("Init" :: modules).toArray.map fun name => { module := name.toName }
  let env ← match ← (importModules imports {} (leakEnv := true) (loadExts := true)).toBaseIO with
    | .ok env => pure (env.setMainModule `Proof)
    | .error error => say output [("failure", toJson (toString error))]; return 1
  let engine : Engine := {
    base := { env, clean := ← IO.mkRef {}, replay := replay env }
    run := Fork.run env
    limit := fun limits => Fork.limit limits.milliseconds.toUInt32 limits.mebibytes.toUInt32
    references := ← IO.mkRef #[] }
  let warm (source : String) : IO Unit := do
    discard (Fork.performQuickly env (← IO.mkRef #[]) (pure ()) { source, limits := ⟨0, 0, 0⟩, gated := true } .empty)
  warm warmUp
  let canSearch ← IO.mkRef false
  serve input output fun request => do
    if !(← canSearch.get) && ["exact?", "apply?"].any (mentions (request.code.getD "")) then
      warm warmUpSearch
      discard (Fork.reap .candidates)
      canSearch.set true
    judge engine request <* Fork.limit 0 0
  return 0
