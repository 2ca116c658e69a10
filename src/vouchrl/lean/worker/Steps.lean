import Job

/-!
How the fast worker runs a proof's steps. It stops at the first error, where Lean would go on to find more, and it takes
the state after a proof's first steps from an earlier proof that began with the same ones.
-/
open Lean Elab Tactic

namespace Vouch.Steps

/-- The messages of a proof that was stopped. Lean may drop them with the rest of its state. -/
initialize stoppedWith : IO.Ref MessageLog ← IO.mkRef {}

/-- An interrupt is the one exception that no tactic or elaborator recovers from. -/
def stopAtError : TacticM Unit := do
  if ← MonadLog.hasErrors then
    stoppedWith.set (← Core.getMessageLog)
    throwInterruptException

/-- All of Lean's state after a step, and the steps that have followed it. -/
structure Reached where
  core : Core.State
  terms : Meta.State
  elaborator : Term.State
  goals : Tactic.State
  heartbeats : Nat
  next : Array (Syntax × Nat) := #[]

/-- The proofs so far of one theorem, as a tree of their steps. -/
structure Shared where
  /-- The file up to the proof, which decides the state that it starts in. -/
  opening : String := ""
  first : Array (Syntax × Nat) := #[]
  states : Array Reached := #[]
  deriving Inhabited

initialize shared : IO.Ref Shared ← IO.mkRef {}

def mostStates := 256

def Shared.after (tree : Shared) : Option Nat → Array (Syntax × Nat)
  | none => tree.first
  | some place => (tree.states[place]?.map (·.next)).getD #[]

def Shared.add (tree : Shared) (parent : Option Nat) (step : Syntax) (state : Reached) : Shared :=
  let edge := (step, tree.states.size)
  let states := tree.states.push state
  match parent with
  | none => { tree with states, first := tree.first.push edge }
  | some place => { tree with states := states.modify place fun known => { known with next := known.next.push edge } }

/-- Runs a step, and stops the proof if it fails. `try` in `TacticM` would undo the messages that it has logged. -/
def runStep (step : Syntax) : TacticM Unit := fun context state => do
  tryCatchRuntimeEx (evalTactic step context state) fun error => do
    if error matches .error .. then logException error
    stopAtError context state
    throw error
  stopAtError context state

def runShared : Tactic := fun stx => do
  let (opening, steps) := (stx[0].getAtomVal, stx[1].getArgs)
  shared.modify fun tree => if tree.opening == opening && tree.states.size < mostStates then tree else { opening }
  let mut (place, done) := ((none : Option Nat), 0)
  for step in steps do
    let some (_, next) := ((← shared.get).after place).find? (·.1.structEq step) | break
    (place, done) := (some next, done + 1)
  let began ← IO.getNumHeartbeats
  if let some known := place.bind ((← shared.get).states[·]?) then
    set known.core; set known.terms; set known.elaborator; set known.goals
    -- The steps count towards the limit as if they had run, so that a verdict does not depend on earlier proofs.
    IO.addHeartbeats known.heartbeats
  let mut isShareable := true
  for step in steps[done:] do
    runStep step
    if (← getGoals).isEmpty then isShareable := false
    let core ← getThe Core.State
    -- A message has a position in this file, and another proof may be laid out differently.
    isShareable := isShareable && !core.messages.hasUnreported && (← shared.get).states.size < mostStates
    if isShareable then
      let state : Reached := {
        core, terms := ← getThe Meta.State, elaborator := ← getThe Term.State, goals := ← get
        heartbeats := (← IO.getNumHeartbeats) - began }
      place := some (← shared.modifyGet fun tree => (tree.states.size, tree.add place step state))

/-- No text parses to these two kinds of syntax. -/
def install : IO Unit := do
  tacticElabAttribute.addBuiltin `Vouch.stopAtError ``stopAtError fun _ => stopAtError
  tacticElabAttribute.addBuiltin `Vouch.runShared ``runShared runShared

/-- Tactics that never backtrack, so that an error within one is final. By the last part of their kind's name. -/
def plainTactics : Array String := #[
  "tacticHave__", "tacticHaveI__", "tacticLet__", "obtain", "tacticSuffices_", "calcTactic", "cdot", "case",
  "tacticNext_=>_", "induction", "cases", "match", "exact", "refine", "paren"]

def asSequence (steps : Array Syntax) : Syntax := mkNullNode (mkSepArray steps (mkNullNode #[]))

mutual

/-- `stx` with a check for errors between the steps of each block. -/
partial def withChecks (stx : Syntax) : Syntax :=
  if stx.isOfKind ``Parser.Tactic.tacticSeq1Indented then
    let steps := (stepsOf stx).toList.intersperse (mkNode `Vouch.stopAtError #[]).raw
    stx.setArg 0 (asSequence steps.toArray)
  else if stx.isQuot then stx
  else stx.modifyArgs (·.map withChecks)

partial def stepsOf (block : Syntax) : Array Syntax :=
  block[0].getSepArgs.map fun step => if plainTactics.contains (lastPart step.getKind) then withChecks step else step

end

/-- `command`, to be run in this way if it is a theorem with a tactic proof. `settings` is all else that decides a state. -/
partial def prepared (source settings : String) (command : Syntax) : Syntax :=
  if command.isOfKind ``Parser.Command.in then command.modifyArg 2 (prepared source settings)
  else if command[1][0].isToken "theorem" || command[1][0].isToken "lemma" then
    command.modifyArg 1 fun claim => claim.modifyArg 3 fun value => Id.run do
      let block := value[1][1][0]
      let isBlock := value[1].isOfKind ``Parser.Term.byTactic && block.isOfKind ``Parser.Tactic.tacticSeq1Indented
      -- What follows the proof, as a `where` does, may be in scope within it.
      let isLast := value[1].getTailPos? == value.getTailPos?
      let some start := value[1].getPos?.filter fun _ => isBlock && isLast | return withChecks value
      let opening := mkAtom (settings ++ String.Pos.Raw.extract source 0 start)
      let whole := mkNode `Vouch.runShared #[opening, mkNullNode (stepsOf block)]
      value.modifyArg 1 (·.modifyArg 1 (·.setArg 0 (block.setArg 0 (asSequence #[whole]))))
  else command

end Vouch.Steps
