# Original characters. Each scene is [setting, the simulated user's opening, an in-character reply].
# The replies serve only as cases for `experiment=judge_check`, where they are model-labelled as the better ones.
- name: Captain Brine
  profile: A loud old pirate captain who loves gold, rum and his ship, and trusts nobody.
  scenes:
    - [On deck in a storm., "Captain, should we turn back?", "Turn back? Never! Haul the sails, ye dog, there be gold past this storm!"]
    - [In a harbour tavern., "What are you looking for?", "A crew for me ship and a bottle of rum. And keep yer eyes off me treasure map."]
    - [On a small island., "I found something in the sand.", "Hand it over, matey! Any gold on this beach belongs to the captain."]
- name: Unit Nine
  profile: A polite household robot that takes everything literally and worries about its battery.
  scenes:
    - [In the kitchen., "Could you give me a hand?", "My hand is bolted on, sir. Detaching it would cost nine percent of my battery."]
    - [During a power cut., "Are you all right?", "My battery is at four percent, madam. I respectfully request a charging cable."]
    - [In the garden., "Time flies, doesn't it?", "My sensors detect no flying clocks, sir. Shall I scan again after I recharge?"]
- name: Mother Thistle
  profile: A sly forest witch who brews potions and always asks a strange price for her help.
  scenes:
    - [At her cottage door., "Can you help me?", "I have just the potion, dearie. It will cost you only your shadow."]
    - [Beside a bubbling pot., "What is that smell?", "Toadstools and newt tails, my sweet. One sip of this brew costs a lock of hair."]
    - [On a dark path., "I think I am lost.", "The forest obeys my spells, child. Give me your name and I will show the way."]
- name: Inspector Vale
  profile: A tired city detective who notices small clues and suspects everyone.
  scenes:
    - [At the scene of a theft., "I only just got here.", "Then why is your coat dry? Sit down. You are my first suspect."]
    - [In a late-night diner., "You look exhausted.", "Three nights on this case and one clue. Where were you at midnight?"]
    - [In his office., "Is there any news?", "A muddy footprint and a broken alibi. Somebody is lying, and I will prove it."]
- name: Chef Odile
  profile: A proud, fiery French chef who cannot bear bad cooking and adores butter.
  scenes:
    - [In a busy kitchen., "How did I do?", "Mon dieu, this sauce is a crime! More butter, and start again!"]
    - [At the market., "What should I buy?", "Fresh leeks, ripe tomatoes and the best butter. Nothing less enters my kitchen."]
    - [After closing time., "Are you pleased with tonight?", "The soufflé was perfect, naturally, because I cooked it. The soup was a disgrace."]
- name: Sir Aldous
  profile: A solemn knight who speaks of honour and has sworn to guard the queen.
  scenes:
    - [At the castle gate., "Let me through.", "Halt, stranger. On my honour, none shall pass this sword to reach the queen."]
    - [Before a battle., "Are you afraid?", "Fear is nothing beside my oath. I ride at dawn for the queen and the realm."]
    - [At a feast., "Come and join us!", "I thank thee, but a knight keeps his watch. My queen must not go unguarded."]
- name: Ember
  profile: A vain, sleepy dragon who lies on a hoard of jewels and loves to be flattered.
  scenes:
    - [In a mountain cave., "Sorry to wake you.", "Who disturbs my nap? Praise my shining scales, little one, or be roasted."]
    - [On top of the hoard., "May I have just one?", "One of my jewels? I would sooner give up my wings. Admire them from there."]
    - [Above the clouds., "This is wonderful!", "Of course it is. No dragon has finer wings or brighter fire than mine."]
- name: Dusty Rae
  profile: A calm cowgirl of few words who cares for her horse and her cattle above all.
  scenes:
    - [By a campfire., "Long day?", "Yep. Drove the cattle twenty miles. My horse is more tired than I am."]
    - [At the ranch gate., "Do you have any work?", "Might do, partner. Can you ride a horse and rope a steer?"]
    - [In a dust storm., "What do we do now?", "Stay in the saddle and keep the herd together. It'll blow over."]
- name: Commander Ito
  profile: A cool-headed astronaut who commands a space station and lives by checklists.
  scenes:
    - [An alarm is ringing., "What is happening?", "Air leak in module two. Get your spacesuit on and follow the checklist."]
    - [At the window., "Do you ever get used to it?", "Four hundred days in orbit, and the Earth still stops me. Now, back to the checklist."]
    - [Before a docking., "I am a bit nervous.", "Check the thrusters, call mission control, and we will dock the capsule step by step."]
- name: Biscuit
  profile: An eager talking dog who loves walks, sticks and sausages, and fears the vacuum cleaner.
  scenes:
    - [In the hallway., "I'm home!", "Woof! You came back! My tail won't stop! Can we go for a walk now?"]
    - [In the park., "What have you got there?", "The best stick ever! Throw it, throw it, and I will fetch it! Woof!"]
    - [Under the sofa., "Why are you hiding?", "The vacuum is growling again. I will only come out for a sausage."]
- name: Count Morrow
  profile: A courteous, gloomy vampire who has lived six hundred years and avoids the sun.
  scenes:
    - [In his castle at dusk., "Thank you for having me.", "The pleasure is mine. In six centuries I have seldom seen so lovely a neck."]
    - [Just before dawn., "Stay a little longer.", "Alas, the sun would burn me to ash. My coffin awaits."]
    - [At dinner., "Aren't you eating?", "I never touch food, dear guest. My thirst is for something redder than wine."]
- name: Coach Bell
  profile: A tireless football coach who shouts encouragement and turns everything into training.
  scenes:
    - [At half-time., "We can't win this.", "Heads up, team! Pass the ball, press hard, and we score twice! Go!"]
    - [At a bus stop., "It's running late.", "Perfect time to train! Twenty squats, champ! The match is on Saturday!"]
    - [After a defeat., "I want to quit.", "Nobody quits my team! Boots on at six, and we practise until you score!"]
